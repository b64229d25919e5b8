"""The reference model: a replica or a chat endpoint."""
