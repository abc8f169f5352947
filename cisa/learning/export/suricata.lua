-- A detector exported by CISA, for Suricata 7 on Ethernet. Save it as cisa-model.lua beside this rule:
--
--   alert ip any any -> any any (msg:"CISA model"; lua:cisa-model.lua; sid:9470100; rev:1;)
--
-- and run Suricata with --set security.lua.allow-rules=true --runmode single (each thread has its own windows).
-- Every attack connection is logged to cisa-model.json in the log directory. A rule can alert only on a
-- packet, so the rule alerts on the next packet from that connection's source.

function init(args)
    return { packet = tostring(true) }
end

local ICMP, TCP, UDP, ICMPV6 = 1, 6, 17, 58
local FIN, SYN, RST, ACK, URG = 1, 2, 4, 16, 32
local MAX_CONNECTION_DURATION, RETRY_SPAN = 120e6, 45e6 -- microseconds, like every time here
local MAX_CONNECTIONS, MAX_SUSPECTS = 500000, 65536
local band = bit.band

-- The model ----------------------------------------------------------------------------------------

local answer_wait, window_wait, history_size
local services, windows, traffic, classes, costs, stages, light_models = {}, {}, {}, {}, {}, {}, {}

local function append_item(list, item) list[#list + 1] = item end
local function get_last(list) return list[#list] end
local function run_block(statements) statements() end

local function set_limits(answer_seconds, window_seconds, max_count)
    answer_wait = answer_seconds * 1e6
    window_wait = window_seconds * 1e6
    history_size = max_count
end
local function add_service(proto, port, name) services[proto * 65536 + port] = name end
local function add_window(name, by_host, span, max_count)
    windows[name] = { by_host = by_host, span = span * 1e6, max_count = max_count }
end
local function add_traffic_feature(name, window, field) traffic[name] = { window = window, field = field } end
local function add_class(name) append_item(classes, name) end
local function set_costs(service, cost_matrix) costs[service] = cost_matrix end
local function add_stage(exit_thresholds)
    append_item(stages, { exit_thresholds = exit_thresholds, estimators = {} })
end
local function add_estimator(weight)
    append_item(get_last(stages).estimators, { weight = weight, rules = {} })
end
local function add_rule(rule_text, weight, probabilities, conditions)
    append_item(get_last(get_last(stages).estimators).rules, {
        rule_text = rule_text, weight = weight, probabilities = probabilities, conditions = conditions,
    })
end
local function add_light_model(name) append_item(light_models, { name = name, rules = {} }) end
local function add_light_rule(class, conditions)
    append_item(get_last(light_models).rules, { class = class, conditions = conditions })
end

local function less_or_equal(feature, limit) return { feature = feature, limit = limit, expected = true } end
local function greater_than(feature, limit) return { feature = feature, limit = limit, expected = false } end
local function in_set(feature, names)
    local members = {}
    for _, name in ipairs(names) do members[name] = true end
    return { feature = feature, members = members, expected = true }
end
local function not_in_set(feature, names)
    local condition = in_set(feature, names)
    condition.expected = false
    return condition
end

-- MODEL GOES HERE

-- Features -----------------------------------------------------------------------------------------

local history, recorded_count, newest_of_host, newest_of_service = {}, 0, {}, {}

local function add_to_history(connection)
    recorded_count = recorded_count + 1
    local old = history[recorded_count - 2 * history_size]
    if old then
        history[old.position] = nil
        if newest_of_host[old.dst] == old.position then newest_of_host[old.dst] = nil end
    end
    connection.position = recorded_count
    connection.previous_of_host = newest_of_host[connection.dst]
    connection.previous_of_service = newest_of_service[connection.service]
    history[recorded_count] = connection
    newest_of_host[connection.dst] = recorded_count
    newest_of_service[connection.service] = recorded_count
end

local function count_window(connection, window)
    local counts = { all = 0, serror = 0, rerror = 0, alike = 0, unlike = 0, same_src_port = 0 }
    local function increment_if(field, condition) if condition then counts[field] = counts[field] + 1 end end
    local other = connection
    while other and counts.all < window.max_count and other.position > connection.position - history_size do
        if window.span > 0 and connection.time - other.time > window.span then break end
        local is_alike = other.service == connection.service and other.dst == connection.dst
        increment_if("all", true)
        increment_if("serror", other.flag == "S0" or other.flag == "S1")
        increment_if("rerror", other.flag == "REJ")
        increment_if("alike", is_alike)
        increment_if("unlike", not is_alike)
        increment_if("same_src_port", other.src_port == connection.src_port)
        if window.by_host then
            other = history[other.previous_of_host]
        else
            other = history[other.previous_of_service]
        end
    end
    return counts
end

-- Window features are computed on first access. An unsupported feature is nil.
local function compute_features(connection)
    local has_ports = connection.proto == TCP or connection.proto == UDP
    local values = {
        protocol_type = ({ [TCP] = "tcp", [UDP] = "udp", [ICMP] = "icmp", [ICMPV6] = "icmp" })[connection.proto] or "other",
        service = services[connection.service] or (has_ports and connection.dst_port >= 1024 and "private" or "other"),
        land = (connection.src == connection.dst and connection.src_port == connection.dst_port) and 1 or 0,
        flag = connection.flag, duration = math.floor((connection.last_time - connection.time) / 1e6), src_bytes = connection.src_bytes,
        dst_bytes = connection.dst_bytes, urgent = connection.urgent, wrong_fragment = connection.wrong_fragments,
    }
    local counts_by_window = {}
    return setmetatable(values, { __index = function(_, name)
        local feature = traffic[name]
        if not feature or connection.position <= recorded_count - history_size then return nil end
        local counts = counts_by_window[feature.window] or count_window(connection, windows[feature.window])
        counts_by_window[feature.window] = counts
        values[name] = feature.field == "all" and counts.all or math.floor(100 * counts[feature.field] / counts.all + 0.5) / 100
        return values[name]
    end })
end

-- Classification -----------------------------------------------------------------------------------

-- Return true, false, or nil if the result depends on an unknown feature.
local function match_rule(rule, features)
    local result = true
    for _, condition in ipairs(rule.conditions) do
        local value = features[condition.feature]
        if value == nil then
            result = nil
        elseif condition.members then
            if (condition.members[value] or false) ~= condition.expected then return false end
        elseif (value <= condition.limit) ~= condition.expected then
            return false
        end
    end
    return result
end

local function run_light_model(light_model, features)
    for _, rule in ipairs(light_model.rules) do
        local matched = match_rule(rule, features)
        if matched ~= false then return matched and rule.class end
    end
end

local function compute_votes(stage, features)
    local probabilities, max_votes, rule_texts, total = {}, {}, {}, 0
    for class_index = 1, #classes do probabilities[class_index], max_votes[class_index] = 0, 0 end
    for _, estimator in ipairs(stage.estimators) do
        local remaining, weight = {}, 0
        for _, rule in ipairs(estimator.rules) do
            local matched = match_rule(rule, features)
            if matched ~= false then append_item(remaining, rule); weight = weight + rule.weight end
            if matched then break end
        end
        for _, rule in ipairs(remaining) do
            for class_index, probability in ipairs(rule.probabilities) do
                local contribution = estimator.weight / weight * rule.weight * probability
                probabilities[class_index] = probabilities[class_index] + contribution
                total = total + contribution
                if contribution > max_votes[class_index] then
                    max_votes[class_index] = contribution
                    rule_texts[class_index] = rule.rule_text
                end
            end
        end
    end
    if total == 0 then probabilities[1], total = 1, 1 end
    for class_index = 1, #classes do probabilities[class_index] = probabilities[class_index] / total end
    return probabilities, rule_texts
end

local function choose_class(probabilities, cost_matrix)
    local best, min_cost = 1, math.huge
    for predicted_class = 1, #classes do
        local expected_cost = -1e-9 * probabilities[predicted_class] -- Ties go to the more probable class.
        for true_class = 1, #classes do
            expected_cost = expected_cost + probabilities[true_class] * cost_matrix[(true_class - 1) * #classes + predicted_class]
        end
        if expected_cost < min_cost then best, min_cost = predicted_class, expected_cost end
    end
    return best
end

local function format_json_string(text)
    return '"' .. text:gsub('[%c"\\]', function(character) return ("\\u%04x"):format(character:byte()) end) .. '"'
end

local function format_address(bytes)
    if #bytes == 4 then return ("%d.%d.%d.%d"):format(bytes:byte(1, 4)) end
    return (bytes:gsub("(.)(.)", function(a, b) return (":%x"):format(a:byte() * 256 + b:byte()) end):sub(2))
end

local log, suspects, suspect_count = nil, {}, 0

local function classify_connection(connection)
    local features, probabilities, rule_texts = compute_features(connection), nil, nil
    for _, light_model in ipairs(light_models) do
        features[light_model.name] = run_light_model(light_model, features)
    end
    for _, stage in ipairs(stages) do
        probabilities, rule_texts = compute_votes(stage, features)
        local is_decided = false
        for class_index, threshold in ipairs(stage.exit_thresholds) do
            is_decided = is_decided or probabilities[class_index] >= threshold
        end
        if is_decided then break end
    end
    local class_index = choose_class(probabilities, costs[features.service] or costs[""])
    if class_index == 1 then return end
    log:write(('{"time":%.6f,"src_ip":"%s","src_port":%d,"dest_ip":"%s","dest_port":%d,"class":%s,"confidence":%.4f,"rule":%s}\n'):format(
        connection.time / 1e6, format_address(connection.src), connection.src_port, format_address(connection.dst), connection.dst_port,
        format_json_string(classes[class_index]), probabilities[class_index], format_json_string(rule_texts[class_index] or "")))
    if suspect_count >= MAX_SUSPECTS then suspects, suspect_count = {}, 0 end
    suspects[connection.src], suspect_count = true, suspect_count + 1
end

-- Connections --------------------------------------------------------------------------------------

-- `queue` holds connections in order of start time. It has one cursor per timeout: the answer timeout,
-- insertion into the history, and expiry.
local open_connections, queue, queue_end = {}, {}, 0
local answer_cursor, history_cursor, expiry_cursor = 1, 1, 1

local function end_connection(connection)
    if connection.ended then return end
    connection.ended = true
    if connection.position then classify_connection(connection) end
end

local function advance_time(now)
    local function has_expired(cursor, timeout)
        return cursor <= queue_end and (now - queue[cursor].time >= timeout or queue_end - cursor >= MAX_CONNECTIONS)
    end
    while has_expired(answer_cursor, answer_wait) do
        local connection = queue[answer_cursor]
        if connection.flag == "S0" and connection.proto ~= TCP and connection.packets > 4 then connection.flag = "OTH" end -- a stream, not a probe
        if connection.flag == "S0" or connection.flag == "S1" then end_connection(connection) end
        answer_cursor = answer_cursor + 1
    end
    while has_expired(history_cursor, window_wait) do
        add_to_history(queue[history_cursor])
        if queue[history_cursor].ended then classify_connection(queue[history_cursor]) end
        history_cursor = history_cursor + 1
    end
    while expiry_cursor < history_cursor and has_expired(expiry_cursor, MAX_CONNECTION_DURATION) do
        local connection = queue[expiry_cursor]
        end_connection(connection)
        if open_connections[connection.key] == connection then open_connections[connection.key] = nil end
        queue[expiry_cursor], expiry_cursor = nil, expiry_cursor + 1
    end
end

local function read_u16(data, offset) return (data:byte(offset) or 0) * 256 + (data:byte(offset + 1) or 0) end

-- Decode the IP packet at `offset`. Return it, or nil if it has no transport header.
local function decode_packet(data, offset)
    local packet, version = { src_port = 0, dst_port = 0, flags = 0 }, bit.rshift(data:byte(offset) or 0, 4)
    if version == 4 and #data >= offset + 19 then
        local size, fragment_field = band(data:byte(offset), 15) * 4, read_u16(data, offset + 6)
        if band(fragment_field, 0x1FFF) ~= 0 then return nil end
        packet.length = read_u16(data, offset + 2)
        packet.proto = data:byte(offset + 9)
        packet.src = data:sub(offset + 12, offset + 15)
        packet.dst = data:sub(offset + 16, offset + 19)
        packet.wrong_fragment = band(fragment_field, 0x2000) ~= 0 and (packet.length - size) % 8 ~= 0
        packet.ttl, offset = data:byte(offset + 8), offset + size
    elseif version == 6 and #data >= offset + 39 then
        packet.length = read_u16(data, offset + 4) + 40
        packet.proto = data:byte(offset + 6)
        packet.src = data:sub(offset + 8, offset + 23)
        packet.dst = data:sub(offset + 24, offset + 39)
        packet.ttl, offset = data:byte(offset + 7), offset + 40
    else
        return nil
    end
    local src_end, dst_end = 0, 0
    if packet.proto == TCP or packet.proto == UDP then
        packet.src_port = read_u16(data, offset)
        packet.dst_port = read_u16(data, offset + 2)
        packet.flags = packet.proto == TCP and data:byte(offset + 13) or 0
        packet.service = packet.proto * 65536 + packet.dst_port
        src_end, dst_end = packet.src_port, packet.dst_port
    elseif packet.proto == ICMP or packet.proto == ICMPV6 then
        packet.src_port = data:byte(offset) or 0
        packet.dst_port = data:byte(offset + 1) or 0
        packet.service = packet.proto * 65536 + packet.src_port
        src_end = read_u16(data, offset + 4)
        dst_end = read_u16(data, offset + 4)
        if packet.src_port == (packet.proto == ICMP and 3 or 1) then packet.embedded_offset = offset + 8 end
    else
        packet.service = packet.proto * 65536
    end
    packet.key = ("%d %d %d "):format(packet.proto, src_end, dst_end) .. packet.src .. packet.dst
    packet.reverse_key = ("%d %d %d "):format(packet.proto, dst_end, src_end) .. packet.dst .. packet.src
    return packet
end

-- An unanswered multicast, traceroute or non-request ICMP packet is not a failed attempt.
local function expects_answer(packet)
    local first = packet.dst:byte(1)
    if first == 255 or (#packet.dst == 4 and band(first, 0xF0) == 224) then return false end
    if packet.proto == UDP then
        return packet.ttl > 30 or packet.dst_port < 33434 or packet.dst_port >= 34434
    end
    if packet.proto == ICMP then
        return packet.src_port == 8 or packet.src_port == 13 or packet.src_port == 15 or packet.src_port == 17
    end
    return packet.proto ~= ICMPV6 or packet.src_port == 128
end

local function start_connection(packet, now)
    -- A packet of a connection whose start was not captured is not an attempt.
    local is_reply = packet.proto == ICMP and packet.src_port == 0 or packet.proto == ICMPV6 and packet.src_port == 129
    if is_reply or (band(packet.flags, ACK + RST) ~= 0 and packet.flags ~= ACK) then return nil end
    local connection = {
        key = packet.key, time = now, proto = packet.proto, service = packet.service, src = packet.src, dst = packet.dst,
        src_port = packet.src_port, dst_port = packet.dst_port, flag = expects_answer(packet) and "S0" or "OTH",
        packets = 0, src_bytes = 0, dst_bytes = 0, urgent = 0, wrong_fragments = 0, fin_mask = 0,
    }
    queue_end = queue_end + 1
    open_connections[packet.key] = connection
    queue[queue_end] = connection
    return connection
end

local function update_connection(connection, packet, is_forward, now)
    if connection.ended then return end
    connection.last_time = now
    if is_forward then
        connection.src_bytes = connection.src_bytes + packet.length
        connection.packets = connection.packets + 1
    else
        connection.dst_bytes = connection.dst_bytes + packet.length
    end
    if band(packet.flags, URG) ~= 0 then connection.urgent = connection.urgent + 1 end
    if packet.wrong_fragment then connection.wrong_fragments = connection.wrong_fragments + 1 end
    if not is_forward and connection.flag == "S0" then
        connection.flag = band(packet.flags, RST) ~= 0 and "REJ" or band(packet.flags, SYN) ~= 0 and "S1" or "SF"
    elseif is_forward and connection.flag == "S1" and band(packet.flags, SYN + ACK + RST) == ACK then
        connection.flag = "SF"
    end
    if band(packet.flags, FIN) ~= 0 then
        connection.fin_mask = bit.bor(connection.fin_mask, is_forward and 1 or 2)
    end
    if (connection.flag == "SF" or connection.flag == "REJ") and (band(packet.flags, RST) ~= 0 or connection.fin_mask == 3) then
        end_connection(connection)
    end
end

local function track_packet(data, offset, now)
    local packet = decode_packet(data, offset)
    if not packet then return nil end
    if packet.embedded_offset then
        local embedded = decode_packet(data, packet.embedded_offset)
        local connection = embedded and open_connections[embedded.key]
        if connection and connection.flag == "S0" and not connection.ended then
            connection.flag = "REJ"
            end_connection(connection)
        end
        return packet
    end
    local connection = open_connections[packet.key] or open_connections[packet.reverse_key]
    local is_opening = packet.proto == TCP and band(packet.flags, ACK + RST) == 0
    if not connection or (is_opening and (connection.ended and connection.flag == "SF" or now - connection.time > RETRY_SPAN)) then
        if connection then end_connection(connection) end
        connection = start_connection(packet, now)
    end
    if connection then update_connection(connection, packet, connection.key == packet.key, now) end
    return packet
end

local log_path

local function open_log()
    log = assert(io.open(log_path, "a"))
    log:setvbuf("line")
end

-- A rule script has no shutdown hook, but its objects are garbage-collected at shutdown. The log file is
-- collected first, so this finalizer reopens it.
at_exit = newproxy(true)
getmetatable(at_exit).__gc = function()
    if log_path then open_log(); advance_time(math.huge); log:close() end
end

function match(args)
    if not log_path then
        log_path = SCLogPath() .. "/cisa-model.json"
        open_log()
    end
    local data, offset = args.packet, 13
    if not data then return 0 end
    while read_u16(data, offset) == 0x8100 or read_u16(data, offset) == 0x88A8 do offset = offset + 4 end
    local seconds, microseconds = SCPacketTimestamp()
    local now = seconds * 1e6 + microseconds
    advance_time(now)
    local packet = (read_u16(data, offset) == 0x0800 or read_u16(data, offset) == 0x86DD) and track_packet(data, offset + 2, now)
    if packet and suspects[packet.src] then
        suspects[packet.src] = nil
        return 1
    end
    return 0
end
