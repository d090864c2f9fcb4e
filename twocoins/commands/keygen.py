"""The `keygen` command."""

import click

lazy from aggregator.dap import keys


@click.command()
@click.argument("file", type=click.Path(dir_okay=False))
@click.option(
    "--mark-unused",
    is_flag=True,
    help="Keep the key in FILE, a helper key that has never served, and let it start a database.",
)
def keygen(file: str, mark_unused: bool) -> None:
    """Write a new private key for an aggregator or a helper, and print its public key."""
    if mark_unused:
        key = keys.read_key_file(file)
        question = (
            "If a helper has aggregated reports with any copy of this key, a new database would "
            "aggregate them again and exceed the privacy budget. Is the key unused?"
        )
        click.confirm(question, abort=True, err=True)
        keys.mark_unused(file)
    else:
        keys.write_key(file, key := keys.generate_key())
    message = f"Wrote {file}. Keep it secret. Its public key, for the collection file, is:"
    click.echo(message, err=True)
    click.echo(key.public)
