"""Several processes on one job: where each sits, how they meet, and what they tell each other."""
