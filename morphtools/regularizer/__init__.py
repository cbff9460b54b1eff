"""The penalty term that drives costly channels to zero."""
