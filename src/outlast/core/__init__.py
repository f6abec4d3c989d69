"""State and decisions. Nothing here reads a clock, a file or a process. The one way in is `engine.Engine.handle`."""
