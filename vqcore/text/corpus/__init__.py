"""From records to sentences or pairs, their three parts and their ids, whatever the format."""
