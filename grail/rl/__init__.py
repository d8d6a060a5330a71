"""The RL library: losses, advantages, learner, parallelism and state. Private."""
