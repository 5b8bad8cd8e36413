"""The work behind each public function."""
