// Does the steps of a JSON script with the C# client, as scripts.py does with Python's: PACKAGE SCRIPT RESULTS.
#nullable enable
using System;
using System.IO;
using System.Linq;
using System.Text.Json.Nodes;
using System.Threading;
using Sparkport;

using var client = new SparkportClient(args[0]);
File.WriteAllText(args[2], new JsonArray([.. JsonNode.Parse(File.ReadAllText(args[1]))!.AsArray().Select(step => Run(step!))]).ToJsonString());

JsonNode Run(JsonNode step)
{
    var tools = step["tools"]?.AsArray();
    if (step["read"] is { } raw && client.Read($"{raw}", tools!) is var read) return new JsonArray(read.Thought, read.Text, read.Calls);
    var sampling = step["sampling"]?.AsObject().ToDictionary(option => option.Key, option => (double)option.Value!);
    var (parts, cancel) = (new JsonArray(), new CancellationTokenSource());
    try
    {
        foreach (var part in client.Chat(step["messages"]!.AsArray(), tools, step["schema"]?.AsObject(), (bool?)step["thinking"] ?? true, (int?)step["max_tokens"], sampling, cancel.Token))
        {
            parts.Add((JsonNode)new JsonArray(part.Kind, part.Call?.DeepClone() ?? part.Text));
            if (parts.Count == (int?)step["cancel_after"]) cancel.Cancel();
        }
    }
    catch (ArgumentException)
    {
        return "refused";
    }
    var counts = new JsonArray(client.PromptTokens, client.ReusedTokens, client.DroppedMessages, client.Passes, client.Context);
    return new JsonObject { ["parts"] = parts, ["answer"] = client.Answer, ["finish"] = client.Finish, ["counts"] = counts };
}
