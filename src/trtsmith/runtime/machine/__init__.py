"""What `doctor` finds. This package needs only the standard library."""
