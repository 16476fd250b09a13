"""Times the row operations and INT4 beside their peers and a plain copy."""
