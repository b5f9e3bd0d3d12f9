"""The ClientApp of `flwr run .`. README.md in this directory leads to local training."""

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedasd.engines.flower import load_node
from fedasd.federation.client import build_error_reply

app = ClientApp()


@app.query()
def handle_query(message: Message, context: Context) -> Message:
    """Compute the query in `message` on the rows of this node's clients, and reply with the sum.

    Training and evaluation are both queries, so this handler replaces `@app.train` and
    `@app.evaluate`. `Update` trains the received weights locally, and returns their change times
    the client's number of training rows.
    """
    try:
        node = load_node(message, context)
        return Message(node.handle_query(message.content, context), reply_to=message)
    except Exception as error:  # the ServerApp then stops the run, and names the client
        return build_error_reply(message, error)
