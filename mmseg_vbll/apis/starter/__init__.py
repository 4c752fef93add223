"""What `init` decides: the layout, the classes, the backbone and the schedule."""
