"""Where text comes from: files, folders, archives, lists and the built-in corpora."""
