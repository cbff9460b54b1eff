"""Gates for graph builders."""
