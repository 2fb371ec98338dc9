"""`optimize`: the route that needs no compiler."""
