"""The native module, op registration, argument checks and dtypes."""
