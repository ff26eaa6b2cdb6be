"""The child process that runs Ray and Ray Tune, and Tune's actor."""
