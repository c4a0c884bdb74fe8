from jaxseg.commands import cli

if __name__ == "__main__":
    cli.command("check")
