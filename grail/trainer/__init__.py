"""The two drivers of `grail.rl`: the trainer node and the offline loop. Private."""
