"""The work behind the commands. Each tool takes its facts from real sessions."""
