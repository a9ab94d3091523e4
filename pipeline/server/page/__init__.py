"""The page at `/`: a chat and a live monitor."""
