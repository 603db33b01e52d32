"""The Triton back end. `plan` is plain Python; `backend` imports Triton and provides `Backend`."""
