"""Passes that find the recurrent layers of a program."""
