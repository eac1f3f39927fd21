// Chat with a sparkport package in stock onnxruntime-genai. Copy this file into your app.
//
//     val client = SparkportClient(folder)
//     for (part in client.chat(messages)) show(part.text)
//     messages.put(client.answer)
//
// It is written for Android. A desktop JVM needs Android's org.json, and hands genai emoji in the wrong encoding.
package sparkport

import ai.onnxruntime.genai.*
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.text.Normalizer
import kotlin.math.max
import kotlin.math.min
import kotlin.random.Random
import org.json.JSONArray
import org.json.JSONObject
import org.json.JSONTokener

/** A piece of an answer. Its `kind` is "thought", "text" or "call"; a call is in OpenAI's form. */
data class Part(val kind: String, val text: String = "", val call: JSONObject? = null)

/** One model and its cache. It gives one answer at a time, and only [cancel] may come from another thread. */
class SparkportClient(private val folder: File) : AutoCloseable {
    /** The latest answer, as the message to add to the conversation. */
    var answer = JSONObject(); private set
    /** Why it ended: "stop", "max_tokens", "context" or "cancelled". */
    var finish = ""; private set
    var promptTokens = 0; private set
    var reusedTokens = 0; private set
    var droppedMessages = 0; private set
    var passes = 0; private set
    var context = 0; private set

    private val about = JSONObject(File(folder, "sparkport_client.json").readText())
    private val lengths = ints("contexts")
    private val patterns = HashMap<String, Regex>()
    private val request = ByteBuffer.allocateDirect(8 * about.getInt("request_size")).order(ByteOrder.nativeOrder())
    private val said = ByteBuffer.allocateDirect(4 * about.getInt("said_size")).order(ByteOrder.nativeOrder())
    private val extraInputs = mapOf(
        "request" to Tensor(request, longArrayOf(request.capacity() / 8L), Tensor.ElementType.float64),
        "said" to Tensor(said, longArrayOf(said.capacity() / 4L), Tensor.ElementType.int32),
    )
    private var model: Model? = null
    private var generator: Generator? = null
    private var cached = listOf<Int>()
    private var guided = false
    private var turn = 0
    @Volatile private var cancelled = false
    private val tokenizer: Tokenizer

    init {
        require(about.getInt("format_version") == 1) { "$folder is for another version of this client. Use its copy." }
        load(lengths.first())
        tokenizer = Tokenizer(model).apply { updateOptions(mapOf("skip_special_tokens" to "false")) }
    }

    /** Streams the answer to messages in OpenAI's form. The oldest turns are left out if they do not fit. */
    fun chat(
        messages: JSONArray, tools: JSONArray = JSONArray(), schema: JSONObject? = null, thinking: Boolean = true,
        maxTokens: Int? = null, sampling: Map<String, Number> = emptyMap(),
    ): Sequence<Part> = sequence {
        val all = messages.objects()
        val room = lengths.last() - min(maxTokens ?: lengths.last(), lengths.last() / 4)
        val starts = all.indices.filter { all[it].getString("role") == "user" }.ifEmpty { listOf(0) }
        var prompt = "" to listOf<Int>()
        for (start in starts) {
            prompt = encode(all.take(starts[0]) + all.drop(start), tools, thinking && schema == null)
            droppedMessages = start - starts[0]
            if (prompt.second.size <= room) break
        }
        val grammar = schema?.let { "start: %json " + ascii(JSONObject("$it").put("x-guidance", about["spacing"])) }
        var raw = if (schema == null && about.regex("opened") in prompt.first) about.getString("thought_open") else ""
        val shown = linkedMapOf("thought" to 0, "text" to 0)
        fun news(vararg parts: String) = shown.keys.zip(parts).mapNotNull { (kind, whole) ->
            whole.drop(shown.getValue(kind)).ifEmpty { null }?.let { shown[kind] = whole.length; Part(kind, it) }
        }
        val hidden = ints("hidden").toSet()
        tokenizer.createStream().use { stream ->
            for (tokens in steps(prompt.second, maxTokens, grammar, sampling)) {
                raw += tokens.filter { it !in hidden }.joinToString("") { stream.decode(it) }
                val (thought, text) = split(raw.replace(about.regex("unfinished"), ""))
                val held = if (tools.length() > 0) about.regex("calling").find(text) else null
                yieldAll(news(thought, text.take(held?.range?.first ?: text.length).trimEnd()))
            }
        }
        val (thought, text, calls) = read(raw, if (schema == null) tools else JSONArray())
        answer = JSONObject().put("role", "assistant").put("content", text)
            .putOpt("reasoning_content", thought.ifEmpty { null }).putOpt("tool_calls", calls.ifEmpty { null }?.let(::JSONArray))
        yieldAll(news(thought, text) + calls.map { Part("call", call = it) })
    }

    /** Ends the answer after the pass that is running. */
    fun cancel() { cancelled = true }

    override fun close() { unload(); tokenizer.close(); extraInputs.values.forEach { it.close() } }

    /** Returns a chat's prompt and its tokens. A mark breaks up each control token that a user or a tool wrote. */
    private fun encode(messages: List<JSONObject>, tools: JSONArray, thinking: Boolean): Pair<String, List<Int>> {
        val control = about.getJSONObject("control")
        fun safe(x: Any?, role: String): Any? = when (x) {
            is String -> if (control.has(role)) x.replace(control.regex(role)) { it.value.take(1) + MARK + it.value.drop(1) } else x
            is JSONArray -> JSONArray(List(x.length()) { safe(x.opt(it), role) })
            is JSONObject -> x.keys().asSequence().fold(JSONObject()) { copy, key ->
                val value = x["$key"].let { if (key == "arguments" && it is String) JSONObject(it.ifEmpty { "{}" }) else it }
                copy.put("$key", safe(value, role))
            }
            else -> x
        }
        val variables = JSONObject().put("tools", safe(tools, "tool")).put("enable_thinking", thinking)
        val turns = JSONArray(messages.map { safe(it, it.getString("role")) })
        turns.put(JSONObject().put("role", "sparkport").put("variables", variables))
        var text = tokenizer.applyChatTemplate("", ascii(turns), null, true) // Tools here would crash genai.
        if (about.getBoolean("composed")) text = Normalizer.normalize(text, Normalizer.Form.NFC)
        return text to text.split(MARK).flatMap { piece -> tokenizer.encode(piece).use { it.getSequence(0).toList() } }
    }

    /** Continues a list of tokens, and gives those that each pass of the model adds. */
    private fun steps(prompt: List<Int>, maxTokens: Int?, grammar: String?, sampling: Map<String, Number>) = sequence {
        val options = about.getJSONArray("fields").let { fields ->
            (0 until fields.length()).associate { fields.getString(it) to about.getJSONArray("defaults")[it] as Number }
        }.toMutableMap()
        require(options.keys.containsAll(sampling.keys)) { "There is no sampling option ${sampling.keys - options.keys}." }
        require(prompt.size in 1..lengths.last()) { "The prompt has ${prompt.size} tokens, and the context is ${lengths.last()}. Shorten it." }
        options += mapOf("seed" to Random.nextInt(Int.MAX_VALUE)) + sampling + ("answer" to prompt.size)
        val end = prompt.size + min(maxTokens ?: lengths.last(), lengths.last() - prompt.size)
        val (text, stop) = prompt.toMutableList() to ints("stop")
        var running = false
        promptTokens = text.size; passes = 0; finish = ""; cancelled = false
        while (finish == "") {
            if (running && text.size < context) {
                cached = listOf(); passes++
            } else { // A grammar cannot move to a longer context halfway, and a long chat stays where its cache is.
                val length = lengths.first { it >= if (grammar != null) end else min(text.size + 1, end) }
                load(if (context > length && 2 * text.size > length) context else length)
                val reused = runPrompt(text, grammar, options + ("end" to min(end, context)))
                if (!running) reusedTokens = reused
                running = true
                if (cached.size < text.size) { finish = "cancelled"; break }
            }
            generator!!.generateNextToken()
            val last = if (generator!!.isDone) stop.first() else generator!!.getLastTokenInSequence(0) // It keeps no stop token.
            val tokens = List(said.getInt(0)) { said.getInt(4 * (3 + it)) } + last
            text += tokens
            cached = text.dropLast(1)
            if (text.last() in stop) finish = "stop"
            else if (text.size >= end) finish = if (text.size - prompt.size == maxTokens) "max_tokens" else "context"
            yield(tokens)
            if (finish == "" && cancelled) finish = "cancelled"
        }
    }

    private fun load(length: Int) {
        if (length == context) return
        unload()
        model = Config(folder.path).use { it.overlay(File(folder, "client_config_$length.json").readText()); Model(it) }
        context = length
    }

    private fun unload() { generator?.close(); model?.close(); generator = null; model = null; context = 0; cached = listOf() }

    /** Fills the cache with `text`, and returns how many of its tokens were there already. */
    private fun runPrompt(text: List<Int>, grammar: String?, options: Map<String, Number>): Int {
        if (grammar != null || guided || cached.isEmpty() || generator!!.tokenCount() > about.getInt("most_tokens")) {
            generator?.close(); generator = null; cached = listOf(); guided = grammar != null
            GeneratorParams(model).use { params -> // Never set max_length: genai would write past its buffer.
                if (grammar != null) {
                    setGuidance(params, grammar)
                    params.setSearchOption("do_sample", true)
                    for (name in listOf("temperature", "top_k", "top_p")) params.setSearchOption(name, max(0.0, options.getValue(name).toDouble()))
                    params.setSearchOption("random_seed", options.getValue("seed").toDouble().mod(2147483648.0))
                }
                generator = Generator(model, params).apply { extraInputs.forEach { (name, tensor) -> setModelInput(name, tensor) } }
            }
        }
        fun shared(known: List<Int>) = text.dropLast(1).zip(known).takeWhile { (a, b) -> a == b }.size
        var keep = shared(cached)
        if (keep < cached.size) keep = min(keep, said.getInt(8)).let { if (it >= said.getInt(4)) it else 0 } // windows reach back only so far
        val stored = shared(ints("opening"))
        val own = mapOf("turn" to ++turn, "keep" to max(keep, stored), "stored" to if (stored > keep) 1 else 0, "choose" to if (guided) 0 else 1)
        (options + own).values.forEachIndexed { at, value -> request.putDouble(8 * at, value.toDouble()) }
        for (at in max(keep, stored) until text.size step about.getInt("piece")) {
            cached = listOf() // Until genai has answered, nobody knows what its cache holds.
            val known = text.take(at + about.getInt("piece"))
            generator!!.appendTokens(known.drop(at).toIntArray())
            cached = known
            if (cancelled) break
        }
        return max(keep, stored)
    }

    /** genai's Java has no call for this, so it goes to genai's C function through JNA, which only a schema needs. */
    private fun setGuidance(params: GeneratorParams, grammar: String) {
        val jna = runCatching { Class.forName("com.sun.jna.Function") }.getOrElse { error("A schema needs net.java.dev.jna:jna. Add it to the app.") }
        val function = jna.getMethod("getFunction", String::class.java, String::class.java).invoke(null, "onnxruntime-genai", "OgaGeneratorParamsSetGuidance")
        val handle = GeneratorParams::class.java.getDeclaredField("nativeHandle").apply { isAccessible = true }.getLong(params)
        val failure = jna.getMethod("invokeLong", Array<Any>::class.java).invoke(function, arrayOf<Any>(handle, "lark_grammar", grammar, 0))
        check(failure == 0L) { "genai refused the schema." }
    }

    /** Returns the thought, the text and the calls of a whole answer. */
    internal fun read(raw: String, tools: JSONArray): Triple<String, String, List<JSONObject>> {
        var (thought, rest) = split(raw)
        val (text, calls) = StringBuilder() to mutableListOf<JSONObject>()
        val schemas = tools.objects().map { it.getJSONObject("function") }.associate { it.getString("name") to it.optJSONObject("parameters") }
        while (rest != "" && schemas.isNotEmpty()) {
            val found = about.getJSONArray("calls").objects().filter { it.getBoolean("tagged") || text.isBlank() }
                .firstNotNullOfOrNull { readCall(it, rest, schemas) }
            if (found == null) text.append(rest[0])
            found?.first?.mapTo(calls) { JSONObject().put("id", "%09x".format(Random.nextLong(1L shl 36))).put("type", "function").put("function", it) }
            rest = found?.second ?: rest.drop(1)
        }
        return Triple(thought, if (calls.isEmpty()) "$text$rest" else "$text".trimEnd(), calls)
    }

    /** Returns the calls of one form that `text` starts with, and the text after them. */
    private fun readCall(form: JSONObject, text: String, schemas: Map<String, JSONObject?>): Pair<List<JSONObject>, String>? {
        val opening = form.regex("open").find(text) ?: return null
        var (name, rest) = opening.groupValues[1] to text.drop(opening.value.length)
        var value: Any? = JSONObject()
        if (!form.isNull("argument")) while (true) {
            val (whole, key, raw) = form.regex("argument").find(rest)?.groupValues ?: break
            (value as JSONObject).put(key, typed(raw, schemas[name]?.optJSONObject("properties")?.optJSONObject(key) ?: JSONObject()))
            rest = rest.drop(whole.length)
        } else value = rest.indices.filter { rest[it] in "}]" && form.regex("close") in rest.drop(it + 1) }.firstNotNullOfOrNull { last ->
            val quoted = rest.take(last + 1).replace(form.regex("unquoted")) { JSONObject.quote((it.groups[1] ?: it.groups[2])!!.value) }
            runCatching { JSONTokener(quoted).nextValue() }.getOrNull()?.also { rest = rest.drop(last + 1) }
        }
        val found = if (name != "") JSONArray().put(JSONObject().put("name", name).put("arguments", value)) else value as? JSONArray ?: JSONArray().put(value)
        val calls = List(found.length()) {
            val call = found.optJSONObject(it)?.takeIf { call -> call.optString("name") in schemas } ?: return null
            JSONObject().put("name", call["name"]).put("arguments", call.optJSONObject("arguments") ?: call.optJSONObject("parameters") ?: return null)
        }
        return form.regex("close").find(rest)?.takeIf { calls.isNotEmpty() }?.let { calls to rest.drop(it.value.length) }
    }

    /** Some families leave strings unquoted, so only the tool's schema tells the number 7 from the text. */
    private fun typed(text: String, schema: JSONObject): Any {
        if ((listOf(schema) + (schema.optJSONArray("anyOf")?.objects() ?: listOf())).any { "string" in it.optString("type") }) return text
        val tokens = JSONTokener(if (text.trim() == "None") "null" else text.trim())
        return runCatching { tokens.nextValue() }.getOrNull()?.takeIf { !tokens.more() && (it !is String || text.trim()[0] == '"') } ?: text
    }

    private fun split(raw: String) = about.regex("thought").find(raw)
        ?.let { it.groupValues[1] to raw.drop(it.value.length).replace(about.regex("dropped"), "").trimStart() } ?: ("" to raw)

    private fun ascii(json: Any) = "$json".replace(Regex("[^ -~]")) { found -> found.value.map { "\\u%04x".format(it.code) }.joinToString("") }
    private fun ints(name: String) = about.getJSONArray(name).let { list -> List(list.length()) { list.getInt(it) } }
    private fun JSONObject.regex(name: String) = getString(name).let { patterns.getOrPut(it) { Regex(it) } }
    private fun JSONArray.objects() = List(length()) { getJSONObject(it) }
}

private const val MARK = "\uFDD0"
