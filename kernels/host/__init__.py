"""The code that runs on the CPU: shapes, schedules of launches, and launching."""
