// Runs Perfetto's trace processor, as built for its web UI, on standard input and output.
// Both carry its RPC stream. The argument is the folder that holds engine_bundle.js.
"use strict";
const fs = require("fs");
const vm = require("vm");

process.chdir(process.argv[2]);

// The bundle expects to be a web worker, and fetches its WebAssembly from beside itself.
const worker = { console, performance, crypto: require("crypto").webcrypto, setTimeout, TextDecoder, URL };
Object.assign(worker, { self: worker, Uint8Array, WorkerGlobalScope: class {}, location: { href: "file:///" } });
worker.XMLHttpRequest = class {
  open(_method, name) {
    this.response = fs.readFileSync(name);
  }
  send() {}
};
vm.runInNewContext(fs.readFileSync("engine_bundle.js", "utf8"), worker);

const port = { postMessage: (reply) => process.stdout.write(Buffer.from(reply)) };
worker.onmessage({ data: port });
setImmediate(() => port.onmessage({ data: fs.readFileSync(0) }));
