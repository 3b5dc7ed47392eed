"""Vector code for this CPU, generated through llvmlite. Nothing here knows what a weight is."""
