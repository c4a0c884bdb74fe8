from jaxseg.commands import cli

if __name__ == "__main__":
    cli.run(cli.main_of("export"))
