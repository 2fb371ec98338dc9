"""Arrays in and out, machines, compiled programs and their launches."""
