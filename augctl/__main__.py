"""The program's entry point. It installs the Ctrl-C handler before it imports the command line."""

from augctl.core.interrupts import install_interrupt_handler


def main() -> None:
    install_interrupt_handler()
    from augctl import cli

    cli.main()


if __name__ == "__main__":
    main()
