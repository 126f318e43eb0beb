"""Tasks that no maintained package offers. Importing this registers them with Gymnasium."""

import gymnasium as gym

gym.register(
    "LearningToRun-v0", "environments.learning_to_run:LearningToRun", max_episode_steps=1000
)
gym.register(
    "LearningToRunFast-v0", "environments.twin.env:LearningToRunFast", max_episode_steps=1000
)
gym.register("DirtFactory-v0", "environments.dirt_factory:DirtFactory")
gym.register("Errand-v0", "environments.errand:Errand")
