"""The interfaces that the regularizers share."""
