"""Each operation's own checks of shapes, which end in the recipe for its problem."""
