// Does the steps of a JSON script with the Kotlin client, as scripts.py does with Python's: PACKAGE SCRIPT RESULTS.
import java.io.File
import org.json.JSONArray
import org.json.JSONObject
import sparkport.SparkportClient

fun run(client: SparkportClient, step: JSONObject): Any {
    val tools = step.optJSONArray("tools") ?: JSONArray()
    if (step.has("read")) return client.read(step.getString("read"), tools).let { JSONArray().put(it.first).put(it.second).put(JSONArray(it.third)) }
    val options = step.optJSONObject("sampling") ?: JSONObject()
    val sampling = options.keys().asSequence().associate { "$it" to options["$it"] as Number }
    val parts = JSONArray()
    try {
        for (part in client.chat(step.getJSONArray("messages"), tools, step.optJSONObject("schema"), step.optBoolean("thinking", true), step.opt("max_tokens") as Int?, sampling)) {
            parts.put(JSONArray().put(part.kind).put(part.call ?: part.text))
            if (parts.length() == step.optInt("cancel_after")) client.cancel()
        }
    } catch (_: IllegalArgumentException) {
        return "refused"
    }
    val counts = with(client) { JSONArray(listOf(promptTokens, reusedTokens, droppedMessages, passes, context)) }
    return JSONObject().put("parts", parts).put("answer", client.answer).put("finish", client.finish).put("counts", counts)
}

fun main(arguments: Array<String>) = SparkportClient(File(arguments[0])).use { client ->
    val steps = JSONArray(File(arguments[1]).readText())
    File(arguments[2]).writeText(JSONArray(List(steps.length()) { run(client, steps.getJSONObject(it)) }).toString())
}
