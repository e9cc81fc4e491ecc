"""The measurements of `bench` and the checks of `doctor`."""
