"""`tinycore amd-report`: what an owner of the hardware runs, and pastes into an issue."""
