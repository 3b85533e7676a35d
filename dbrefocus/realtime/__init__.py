"""The engine inside a scanner: frames in, and pictures out, within a latency budget."""
