"""The path of one frame, for `Plan`, `Scanner`, `recover` and `bench`."""
