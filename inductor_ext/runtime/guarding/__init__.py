"""Puts a site's calls and replays before the guard, and says what runs after a rejection."""
