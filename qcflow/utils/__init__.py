"""File, text and progress utilities that do not depend on chemistry."""
