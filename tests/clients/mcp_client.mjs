// Reads and writes through the given command until mcp_clients.py has done its killing.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { setTimeout } from "node:timers/promises";

const require = createRequire(`${process.env.CLIENTS}/`);
const { Client } = require("@modelcontextprotocol/sdk/client/index.js");
const { StdioClientTransport } = require("@modelcontextprotocol/sdk/client/stdio.js");

const [command, ...args] = process.argv.slice(2);
const [home, told] = [process.env.HOME, { reads: [], writes: [] }];
const client = new Client({ name: "trial", version: "1" });
await client.connect(new StdioClientTransport({ command, args, env: process.env, stderr: "ignore" }));
await client.listTools();
writeFileSync(`${home}/ready`, "");
while (!existsSync(`${home}/done`)) {
  const calls = JSON.parse(readFileSync(`${home}/calls.json`, "utf8").replaceAll("#", told.reads.length));
  const results = await Promise.all(calls.map(([name, it]) => client.callTool({ name, arguments: it })));
  results.forEach((it, at) => Object.values(told)[at].push(it.isError ? it.content[0].text : null));
  await setTimeout(20);
}
await client.close();
console.log(JSON.stringify(told));
