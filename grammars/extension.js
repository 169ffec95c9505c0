// Starts `archdsl lsp` for VS Code.

const { workspace } = require("vscode");
const { LanguageClient } = require("vscode-languageclient/node");

let client;

exports.activate = () => {
  const command = workspace.getConfiguration("archdsl").get("path");
  client = new LanguageClient("archdsl", { command, args: ["lsp"] }, {
    documentSelector: [{ language: "arch" }],
    synchronize: { fileEvents: workspace.createFileSystemWatcher("**/*.arch") },
  });
  return client.start();
};

exports.deactivate = () => client?.stop();
