// Chat with a sparkport package in stock onnxruntime-genai. Copy this file into your app.
//
//     using var client = new SparkportClient(folder);
//     foreach (var part in client.Chat(messages)) Console.Write(part.Text);
//     messages.Add(client.Answer);
#nullable enable
using System;
using System.Collections.Generic;
using System.IO;
using System.Linq;
using System.Runtime.InteropServices;
using System.Text;
using System.Text.Json;
using System.Text.Json.Nodes;
using System.Text.RegularExpressions;
using System.Threading;
using Microsoft.ML.OnnxRuntimeGenAI;

namespace Sparkport;

/// <summary>A piece of an answer. Its kind is "thought", "text" or "call"; a call is in OpenAI's form.</summary>
public record Part(string Kind, string Text = "", JsonNode? Call = null);

/// <summary>One model and its cache. It gives one answer at a time.</summary>
public sealed class SparkportClient : IDisposable
{
    /// <summary>The latest answer, as the message to add to the conversation.</summary>
    public JsonObject Answer { get; private set; } = [];
    /// <summary>Why it ended: "stop", "max_tokens", "context" or "cancelled".</summary>
    public string Finish { get; private set; } = "";
    public int PromptTokens { get; private set; }
    public int ReusedTokens { get; private set; }
    public int DroppedMessages { get; private set; }
    public int Passes { get; private set; }
    public int Context { get; private set; }

    const string Mark = "\uFDD0";
    readonly string folder;
    readonly JsonNode about;
    readonly int[] lengths, said;
    readonly double[] request;
    readonly Dictionary<string, Tensor> extraInputs;
    readonly Tokenizer tokenizer;
    Model? model;
    Generator? generator;
    int[] cached = [];
    bool guided;
    int turn;

    public SparkportClient(string folder)
    {
        (this.folder, about) = (folder, JsonNode.Parse(File.ReadAllText(Path.Join(folder, "sparkport_client.json")))!);
        if (Int("format_version") != 1) throw new ArgumentException($"{folder} is for another version of this client. Use its copy.");
        (request, said) = (GC.AllocateArray<double>(Int("request_size"), pinned: true), GC.AllocateArray<int>(Int("said_size"), pinned: true));
        static Tensor Wrap(Array buffer, ElementType type) => new(Marshal.UnsafeAddrOfPinnedArrayElement(buffer, 0), [buffer.Length], type);
        extraInputs = new() { ["request"] = Wrap(request, ElementType.float64), ["said"] = Wrap(said, ElementType.int32) };
        Load((lengths = Ints("contexts"))[0]);
        (tokenizer = new Tokenizer(model)).UpdateOptions(new() { ["skip_special_tokens"] = "false" });
    }

    /// <summary>Streams the answer to messages in OpenAI's form. The oldest turns are left out if they do not fit.</summary>
    public IEnumerable<Part> Chat(JsonArray messages, JsonArray? tools = null, JsonObject? schema = null, bool thinking = true,
        int? maxTokens = null, Dictionary<string, double>? sampling = null, CancellationToken cancel = default)
    {
        tools ??= [];
        var room = lengths[^1] - Math.Min(maxTokens ?? lengths[^1], lengths[^1] / 4);
        var starts = Enumerable.Range(0, messages.Count).Where(at => $"{messages[at]!["role"]}" == "user").DefaultIfEmpty().ToArray();
        (string Text, int[] Tokens) prompt = ("", []);
        foreach (var start in starts)
        {
            prompt = Encode([.. messages.Take(starts[0]), .. messages.Skip(start)], tools, thinking && schema is null);
            DroppedMessages = start - starts[0];
            if (prompt.Tokens.Length <= room) break;
        }
        var guide = schema?.DeepClone();
        if (guide is not null) guide["x-guidance"] = about["spacing"]!.DeepClone();
        var raw = schema is null && Find(about["opened"], prompt.Text).Success ? $"{about["thought_open"]}" : "";
        var shown = new Dictionary<string, int> { ["thought"] = 0, ["text"] = 0 };
        IEnumerable<Part> News(string thought, string text)
        {
            foreach (var (kind, whole) in new[] { ("thought", thought), ("text", text) })
                if (whole.Length > shown[kind]) { yield return new(kind, whole[shown[kind]..]); shown[kind] = whole.Length; }
        }
        var hidden = Ints("hidden").ToHashSet();
        using var stream = tokenizer.CreateStream();
        foreach (var tokens in Steps(prompt.Tokens, maxTokens, guide is null ? null : "start: %json " + guide.ToJsonString(), sampling ?? [], cancel))
        {
            raw += string.Concat(tokens.Where(token => !hidden.Contains(token)).Select(stream.Decode));
            var (thought, text) = Split(Regex.Replace(raw, $"{about["unfinished"]}", ""));
            var held = Find(about["calling"], text);
            foreach (var part in News(thought, (tools.Count > 0 && held.Success ? text[..held.Index] : text).TrimEnd())) yield return part;
        }
        var whole = Read(raw, schema is null ? tools : []);
        Answer = new() { ["role"] = "assistant", ["content"] = whole.Text };
        if (whole.Thought != "") Answer["reasoning_content"] = whole.Thought;
        if (whole.Calls.Count > 0) Answer["tool_calls"] = whole.Calls;
        foreach (var part in News(whole.Thought, whole.Text).Concat(whole.Calls.Select(call => new Part("call", Call: call)))) yield return part;
    }

    public void Dispose() { Unload(); tokenizer.Dispose(); foreach (var tensor in extraInputs.Values) tensor.Dispose(); }

    // Returns a chat's prompt and its tokens. A mark breaks up each control token that a user or a tool wrote.
    (string, int[]) Encode(JsonNode?[] messages, JsonArray tools, bool thinking)
    {
        JsonNode? Safe(JsonNode? x, string role, string key = "") => x switch
        {
            JsonObject fields => new JsonObject(fields.Select(field => KeyValuePair.Create(field.Key, Safe(field.Value, role, field.Key)))),
            JsonArray items => new JsonArray([.. items.Select(item => Safe(item, role))]),
            _ when x?.GetValueKind() != JsonValueKind.String => x?.DeepClone(),
            _ when key == "arguments" => JsonNode.Parse($"{x}" == "" ? "{}" : $"{x}"),
            _ => Regex.Replace($"{x}", $"{about["control"]![role] ?? "(?!)"}", found => found.Value.Insert(1, Mark)),
        };
        var variables = new JsonObject { ["tools"] = Safe(tools, "tool"), ["enable_thinking"] = thinking };
        JsonArray turns = [.. messages.Select(message => Safe(message, $"{message!["role"]}"))];
        turns.Add((JsonNode)new JsonObject { ["role"] = "sparkport", ["variables"] = variables });
        var text = tokenizer.ApplyChatTemplate("", turns.ToJsonString(), "", true);
        if ((bool)about["composed"]!) text = text.Normalize(NormalizationForm.FormC);
        return (text, [.. text.Split(Mark).SelectMany(piece => { using var encoded = tokenizer.Encode(piece); return encoded[0].ToArray(); })]);
    }

    // Continues a list of tokens, and gives those that each pass of the model adds.
    IEnumerable<int[]> Steps(int[] prompt, int? maxTokens, string? grammar, Dictionary<string, double> sampling, CancellationToken cancel)
    {
        if (prompt.Length == 0 || prompt.Length > lengths[^1])
            throw new ArgumentException($"The prompt has {prompt.Length} tokens, and the context is {lengths[^1]}. Shorten it.");
        about["defaults"]!.AsArray().Select(value => (double)value!).ToArray().CopyTo(request, 0);
        Field("seed") = Random.Shared.Next();
        foreach (var (name, value) in sampling) Field(name) = value;
        Field("answer") = prompt.Length;
        var (text, stop, end) = (prompt, Ints("stop"), prompt.Length + Math.Min(maxTokens ?? lengths[^1], lengths[^1] - prompt.Length));
        (PromptTokens, Passes, Finish) = (text.Length, 0, "");
        while (Finish == "")
        {
            if (text != prompt && text.Length < Context) (cached, Passes) = ([], Passes + 1);
            else // A grammar cannot move to a longer context halfway, and a long chat stays where its cache is.
            {
                var length = lengths.First(n => n >= (grammar is null ? Math.Min(text.Length + 1, end) : end));
                Load(Context > length && 2 * text.Length > length ? Context : length);
                Field("end") = Math.Min(end, Context);
                var reused = RunPrompt(text, grammar, cancel);
                if (text == prompt) ReusedTokens = reused;
                if (cached.Length < text.Length) { Finish = "cancelled"; break; }
            }
            generator!.GenerateNextToken();
            int[] tokens = [.. said[3..(3 + said[0])], generator.GetNextTokens()[0]];
            text = [.. text, .. tokens];
            cached = text[..^1];
            if (stop.Contains(text[^1])) Finish = "stop";
            else if (text.Length >= end) Finish = text.Length - prompt.Length == maxTokens ? "max_tokens" : "context";
            yield return tokens;
            if (Finish == "" && cancel.IsCancellationRequested) Finish = "cancelled";
        }
    }

    void Load(int length)
    {
        if (length == Context) return;
        Unload();
        using var config = new Config(folder);
        config.Overlay(File.ReadAllText(Path.Join(folder, $"client_config_{length}.json")));
        (model, Context) = (new Model(config), length);
    }

    void Unload() { generator?.Dispose(); model?.Dispose(); (generator, model, Context, cached) = (null, null, 0, []); }

    // Fills the cache with the text, and returns how many of its tokens were there already.
    int RunPrompt(int[] text, string? grammar, CancellationToken cancel)
    {
        if (grammar is not null || guided || cached.Length == 0 || generator!.TokenCount() > (ulong)Int("most_tokens"))
        {
            generator?.Dispose();
            (generator, cached, guided) = (null, [], grammar is not null);
            using var options = new GeneratorParams(model); // Never set max_length: genai would write past its buffer.
            if (guided)
            {
                options.SetGuidance("lark_grammar", grammar);
                options.SetSearchOption("do_sample", true);
                foreach (var name in new[] { "temperature", "top_k", "top_p" }) options.SetSearchOption(name, Math.Max(0, Field(name)));
                options.SetSearchOption("random_seed", Field("seed") % 2147483648);
            }
            generator = new Generator(model, options);
            foreach (var (name, tensor) in extraInputs) generator.SetModelInput(name, tensor);
        }
        var (keep, stored) = (text.AsSpan(..^1).CommonPrefixLength(cached), text.AsSpan(..^1).CommonPrefixLength(Ints("opening")));
        if (keep < cached.Length) keep = Math.Min(keep, said[2]) >= said[1] ? Math.Min(keep, said[2]) : 0; // Windows reach back only so far.
        (Field("turn"), Field("keep"), Field("stored"), Field("choose")) = (++turn, Math.Max(keep, stored), stored > keep ? 1 : 0, guided ? 0 : 1);
        for (var at = Math.Max(keep, stored); at < text.Length; at += Int("piece"))
        {
            cached = []; // Until genai has answered, nobody knows what its cache holds.
            var known = text[..Math.Min(at + Int("piece"), text.Length)];
            generator.AppendTokens(known.AsSpan(at));
            cached = known;
            if (cancel.IsCancellationRequested) break;
        }
        return Math.Max(keep, stored);
    }

    // Returns the thought, the text and the calls of a whole answer.
    internal (string Thought, string Text, JsonArray Calls) Read(string raw, JsonArray tools)
    {
        var ((thought, rest), text, calls) = (Split(raw), "", new JsonArray());
        var schemas = tools.ToDictionary(tool => $"{tool!["function"]!["name"]}", tool => tool!["function"]!["parameters"]);
        while (rest != "" && schemas.Count > 0)
        {
            var found = about["calls"]!.AsArray().Where(form => (bool)form!["tagged"]! || string.IsNullOrWhiteSpace(text))
                .Select(form => ReadCall(form!, rest, schemas)).FirstOrDefault(read => read is not null);
            foreach (var call in found?.Calls ?? [])
                calls.Add((JsonNode)new JsonObject { ["id"] = $"{Random.Shared.NextInt64(1L << 36):x9}", ["type"] = "function", ["function"] = call });
            (text, rest) = found is null ? (text + rest[0], rest[1..]) : (text, found.Value.After);
        }
        return (thought, calls.Count > 0 ? text.TrimEnd() : text + rest, calls);
    }

    // Returns the calls of one form that the text starts with, and the text after them.
    static (JsonObject[] Calls, string After)? ReadCall(JsonNode form, string text, Dictionary<string, JsonNode?> schemas)
    {
        if (Find(form["open"], text) is not { Success: true } opening) return null;
        var (name, rest) = (opening.Groups[1].Value, text[opening.Length..]);
        JsonNode? value = form["argument"] is null ? null : new JsonObject();
        for (; value is not null && Find(form["argument"], rest) is { Success: true } pair; rest = rest[pair.Length..])
            value[pair.Groups[1].Value] = Typed(pair.Groups[2].Value, schemas.GetValueOrDefault(name)?["properties"]?[pair.Groups[1].Value]);
        for (var end = 1; value is null && end <= rest.Length; end++)
            if (rest[end - 1] is '}' or ']' && TryParse(Regex.Replace(rest[..end], $"{form["unquoted"]}", Quoted), out value)) rest = rest[end..];
        JsonNode?[] found = name != "" ? [new JsonObject { ["name"] = name, ["arguments"] = value }] : value is JsonArray many ? [.. many] : [value];
        var calls = found.OfType<JsonObject>().Where(call => schemas.ContainsKey($"{call["name"]}") && (call["arguments"] ?? call["parameters"]) is JsonObject)
            .Select(call => new JsonObject { ["name"] = $"{call["name"]}", ["arguments"] = (call["arguments"] ?? call["parameters"])!.DeepClone() }).ToArray();
        return calls.Length > 0 && calls.Length == found.Length && Find(form["close"], rest) is { Success: true } closing ? (calls, rest[closing.Length..]) : null;
    }

    // Some families leave strings unquoted, so only the tool's schema tells the number 7 from the text.
    static JsonNode? Typed(string text, JsonNode? schema)
    {
        var isText = (schema?["anyOf"]?.AsArray() ?? []).Append(schema).Any(choice => $"{choice?["type"]}".Contains("string"));
        return !isText && TryParse(text.Trim() switch { "True" => "true", "False" => "false", "None" => "null", _ => text }, out var value) ? value : text;
    }

    static bool TryParse(string json, out JsonNode? value)
    {
        try { value = JsonNode.Parse(json); return true; } catch (JsonException) { value = null; return false; }
    }

    (string, string) Split(string raw) => Find(about["thought"], raw) is { Success: true } found
        ? (found.Groups[1].Value, Regex.Replace(raw[found.Length..], $"{about["dropped"]}", "").TrimStart()) : ("", raw);

    ref double Field(string name) => ref request[about["fields"]!.AsArray().Select(field => $"{field}").ToList().IndexOf(name) is >= 0 and var at
        ? at : throw new ArgumentException($"There is no sampling option {name}.")];

    static string Quoted(Match found) => JsonValue.Create(found.Groups[found.Groups[1].Success ? 1 : 2].Value).ToJsonString();
    static Match Find(JsonNode? pattern, string text) => Regex.Match(text, $"{pattern}");
    int Int(string name) => (int)about[name]!;
    int[] Ints(string name) => [.. about[name]!.AsArray().Select(value => (int)value!)];
}
