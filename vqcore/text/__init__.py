"""From a user's data to ids, for both text models: sources/ -> formats/ -> corpus/."""
