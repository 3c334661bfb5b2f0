"""Pass rates on a user's coding tasks, baseline against candidate."""
