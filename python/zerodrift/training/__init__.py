"""What surrounds the engine's training loop: threads, signals, callbacks, logs and progress."""
