"""The subcommands of `moe-plugin`."""
