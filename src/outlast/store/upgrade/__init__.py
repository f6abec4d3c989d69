"""All that is needed to read the run folders of earlier releases. Nothing else knows of their formats."""
