// Runs the MCP SDK's server on $SOCKET, and its client against ok.test over each transport.
const http = require("node:http");
const net = require("node:net");
const tls = require("node:tls");
const { Duplex, PassThrough } = require("node:stream");
const sdk = (path) => require(`@modelcontextprotocol/sdk/${path}.js`);

// fetch knows no proxy, so its connections are made here.
const connect = tls.connect;
tls.connect = (options) => {
  const proxy = new URL(process.env.https_proxy);
  const tunnel = net.connect(proxy.port, proxy.hostname);
  const [readable, writable] = [new PassThrough(), new PassThrough()];
  tunnel.write(`CONNECT ${options.host}:443 HTTP/1.1\r\n\r\n`);
  tunnel.once("data", () => writable.pipe(tunnel).pipe(readable));
  return connect({ ...options, socket: Object.assign(Duplex.from({ readable, writable }), { setTimeout() {} }) });
};

function newServer() {
  const server = new (sdk("server/mcp").McpServer)({ name: "mock", version: "1" });
  for (const name of ["search_code", "delete_all", "search_docs"]) {
    server.registerTool(name, {}, () => ({ content: [{ type: "text", text: `ran ${name}` }] }));
  }
  return server;
}

let older;
async function serve(request, response) {
  if (request.url === "/sse") {
    older = new (sdk("server/sse").SSEServerTransport)("/messages", response);
    return newServer().connect(older);
  }
  if (request.url.startsWith("/messages")) return older.handlePostMessage(request, response);
  const transport = new (sdk("server/streamableHttp").StreamableHTTPServerTransport)({ enableJsonResponse: request.url === "/json" });
  await newServer().connect(transport);
  return transport.handleRequest(request, response);
}

http.createServer(serve).listen(process.env.SOCKET, async () => {
  const results = {};
  for (const path of ["json", "events", "sse"]) {
    const Transport = path === "sse" ? sdk("client/sse").SSEClientTransport : sdk("client/streamableHttp").StreamableHTTPClientTransport;
    const client = new (sdk("client/index").Client)({ name: "agent", version: "1" });
    await client.connect(new Transport(new URL(`https://ok.test/${path}`)));
    results[path] = {
      listed: (await client.listTools()).tools.map((tool) => tool.name).join(),
      refused: await client.callTool({ name: "delete_all" }).then(JSON.stringify, String),
      found: (await client.callTool({ name: "search_code" })).content[0].text,
    };
    await client.close();
  }
  process.stdout.write(JSON.stringify(results), () => process.exit());
});
