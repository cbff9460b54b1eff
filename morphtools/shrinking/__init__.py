"""`shrink`: its two methods, fade then cut and cut then train."""
