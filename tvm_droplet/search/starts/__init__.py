"""Where a descent starts: tiles that suit the hardware, or that won for a similar kernel."""
