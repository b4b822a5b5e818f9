"""Maps a task over trials: in chunks, compiled once, on every core or device."""
