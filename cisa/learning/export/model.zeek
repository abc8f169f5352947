##! A detector exported by CISA. Load it with `zeek -i eth0 cisa-model.zeek`.
##! Each attack connection raises a notice, once an hour for the same source and class.

@load base/frameworks/notice
@load base/protocols/conn

module CISA;

export {
	redef enum Notice::Type += { Attack };
}

# Bytes and packets are counted at the IP layer, as in CISA.
redef use_conn_size_analyzer = T;

type Condition: record {
	feature: string;
	expected: bool;
	limit: double &optional;
	members: set[string] &optional;
};
type Rule: record { rule_text: string; weight: double; probabilities: vector of double; conditions: vector of Condition; };
type Estimator: record { weight: double; rules: vector of Rule; };
type Stage: record { exit_thresholds: vector of double; estimators: vector of Estimator; };
type LightModel: record { name: string; rules: vector of Rule; };  # Each rule's `rule_text` is its class.
type Vote: record { probabilities: vector of double; rule_texts: vector of string; };
type Window: record { by_host: bool; span: interval; max_count: count; };
type TrafficFeature: record { window: string; field: string; };

type Entry: record {
	start: time;
	host: addr;
	service_key: count;
	src_port: count;
	flag: string;
	position: count;
	previous_of_host: count;
	previous_of_service: count;
};

type Features: record {
	entry: Entry;
	texts: table[string] of string;
	numbers: table[string] of double;
};

redef record connection += {
	cisa_entry: Entry &optional;
	cisa_ended: bool &default=F;
};

global window_wait: interval;
global history_size: count;
global services: table[count] of string;
global windows: table[string] of Window;
global traffic: table[string] of TrafficFeature;
global classes: vector of string;
global costs: table[string] of vector of double;
global stages: vector of Stage;
global light_models: vector of LightModel;

global recent: table[count] of Entry;
global recorded_count = 0;
global newest_of_host: table[addr] of count &default=0;
global newest_of_service: table[count] of count &default=0;

# The model

function set_limits(answer_seconds: double, window_seconds: double, max_count: count)
	{
	window_wait = double_to_interval(window_seconds);
	history_size = max_count;
	}

function add_service(proto: count, port_number: count, name: string)
	{
	services[proto * 65536 + port_number] = name;
	}

function add_window(name: string, by_host: bool, span: double, max_count: count)
	{
	windows[name] = Window($by_host=by_host, $span=double_to_interval(span), $max_count=max_count);
	}

function add_traffic_feature(name: string, window: string, field: string)
	{
	traffic[name] = TrafficFeature($window=window, $field=field);
	}

function add_class(name: string)
	{
	classes += name;
	}

function set_costs(service: string, cost_matrix: vector of double)
	{
	costs[service] = cost_matrix;
	}

function add_stage(exit_thresholds: vector of double)
	{
	local estimators: vector of Estimator;
	stages += Stage($exit_thresholds=exit_thresholds, $estimators=estimators);
	}

function add_estimator(weight: double)
	{
	local rules: vector of Rule;
	stages[|stages| - 1]$estimators += Estimator($weight=weight, $rules=rules);
	}

function add_rule(rule_text: string, weight: double, probabilities: vector of double, conditions: vector of Condition)
	{
	local estimators = stages[|stages| - 1]$estimators;
	estimators[|estimators| - 1]$rules += Rule($rule_text=rule_text, $weight=weight, $probabilities=probabilities, $conditions=conditions);
	}

function add_light_model(name: string)
	{
	local rules: vector of Rule;
	light_models += LightModel($name=name, $rules=rules);
	}

function add_light_rule(verdict: string, conditions: vector of Condition)
	{
	local probabilities: vector of double;
	light_models[|light_models| - 1]$rules += Rule($rule_text=verdict, $weight=1.0, $probabilities=probabilities, $conditions=conditions);
	}

function less_or_equal(feature: string, limit: double): Condition
	{
	return Condition($feature=feature, $expected=T, $limit=limit);
	}

function greater_than(feature: string, limit: double): Condition
	{
	return Condition($feature=feature, $expected=F, $limit=limit);
	}

function in_set(feature: string, names: vector of string): Condition
	{
	local members: set[string];
	for ( i in names )
		add members[names[i]];
	return Condition($feature=feature, $expected=T, $members=members);
	}

function not_in_set(feature: string, names: vector of string): Condition
	{
	local condition = in_set(feature, names);
	condition$expected = F;
	return condition;
	}

event zeek_init()
	{
# MODEL GOES HERE
	}

# Features

function get_flag(c: connection): string
	{
	if ( get_port_transport_proto(c$id$resp_p) != tcp )
		return c$resp?$num_pkts && c$resp$num_pkts > 0 ? "SF" : "S0";
	if ( "h" in c$history )
		return "A" in c$history || "D" in c$history ? "SF" : "S1";
	if ( "r" in c$history )
		return "REJ";
	return "S" in c$history ? "S0" : "OTH";
	}

function get_service_key(id: conn_id): count
	{
	local proto = get_port_transport_proto(id$resp_p);
	if ( proto == icmp )
		return ( is_v6_addr(id$resp_h) ? 58 : 1 ) * 65536 + port_to_count(id$orig_p);
	return ( proto == tcp ? 6 : 17 ) * 65536 + port_to_count(id$resp_p);
	}

function add_to_history(c: connection)
	{
	++recorded_count;
	if ( recorded_count > 2 * history_size )
		{
		local old = recent[recorded_count - 2 * history_size];
		delete recent[old$position];
		if ( newest_of_host[old$host] == old$position )
			delete newest_of_host[old$host];
		}
	local key = get_service_key(c$id);
	c$cisa_entry = Entry($start=c$start_time, $host=c$id$resp_h, $service_key=key,
	    $src_port=port_to_count(c$id$orig_p), $flag=get_flag(c), $position=recorded_count,
	    $previous_of_host=newest_of_host[c$id$resp_h], $previous_of_service=newest_of_service[key]);
	recent[recorded_count] = c$cisa_entry;
	newest_of_host[c$id$resp_h] = recorded_count;
	newest_of_service[key] = recorded_count;
	}

# Compute all features of one window in a single pass over the history.
function count_window(features: Features, name: string)
	{
	local window = windows[name];
	local current = features$entry;
	local counts: table[string] of double = table() &default=0.0;
	local history_index = current$position;
	while ( history_index in recent && counts["all"] < window$max_count && history_index + history_size > current$position )
		{
		local other = recent[history_index];
		if ( window$span > 0 secs && current$start - other$start > window$span )
			break;
		local is_alike = other$service_key == current$service_key && other$host == current$host;
		counts["all"] += 1.0;
		counts["serror"] += other$flag == "S0" || other$flag == "S1" ? 1.0 : 0.0;
		counts["rerror"] += other$flag == "REJ" ? 1.0 : 0.0;
		counts[is_alike ? "alike" : "unlike"] += 1.0;
		counts["same_src_port"] += other$src_port == current$src_port ? 1.0 : 0.0;
		history_index = window$by_host ? other$previous_of_host : other$previous_of_service;
		}
	for ( feature, definition in traffic )
		if ( definition$window == name )
			features$numbers[feature] = definition$field == "all" ? counts["all"] :
			    floor(100.0 * counts[definition$field] / counts["all"] + 0.5) / 100.0;
	}

function compute_features(c: connection): Features
	{
	local proto = get_port_transport_proto(c$id$resp_p);
	local key = c$cisa_entry$service_key;
	local default_service = proto != icmp && port_to_count(c$id$resp_p) >= 1024 ? "private" : "other";
	local texts: table[string] of string;
	texts["protocol_type"] = cat(proto);
	texts["service"] = key in services ? services[key] : default_service;
	texts["flag"] = c$cisa_entry$flag;
	local numbers: table[string] of double;
	numbers["land"] = c$id$orig_h == c$id$resp_h && c$id$orig_p == c$id$resp_p ? 1.0 : 0.0;
	numbers["duration"] = floor(interval_to_double(c$duration));
	if ( c$orig?$num_bytes_ip && c$resp?$num_bytes_ip )
		{
		numbers["src_bytes"] = c$orig$num_bytes_ip + 0.0;
		numbers["dst_bytes"] = c$resp$num_bytes_ip + 0.0;
		}
	return Features($entry=c$cisa_entry, $texts=texts, $numbers=numbers);
	}

# Classification

# Return "yes", "no", or "maybe" if the result depends on an unknown feature.
function match_rule(rule: Rule, features: Features): string
	{
	local result = "yes";
	for ( i in rule$conditions )
		{
		local condition = rule$conditions[i];
		local name = condition$feature;
		if ( name in traffic && name !in features$numbers && features$entry$position + history_size > recorded_count )
			count_window(features, traffic[name]$window);
		if ( condition?$members && name in features$texts )
			{
			if ( ( features$texts[name] in condition$members ) != condition$expected )
				return "no";
			}
		else if ( condition?$limit && name in features$numbers )
			{
			if ( ( features$numbers[name] <= condition$limit ) != condition$expected )
				return "no";
			}
		else
			result = "maybe";
		}
	return result;
	}

function run_light_model(light_model: LightModel, features: Features)
	{
	for ( i in light_model$rules )
		{
		local matched = match_rule(light_model$rules[i], features);
		if ( matched == "yes" )
			features$texts[light_model$name] = light_model$rules[i]$rule_text;
		if ( matched != "no" )
			return;
		}
	}

function find_remaining_rules(estimator: Estimator, features: Features): vector of Rule
	{
	local remaining: vector of Rule;
	for ( i in estimator$rules )
		{
		local matched = match_rule(estimator$rules[i], features);
		if ( matched != "no" )
			remaining += estimator$rules[i];
		if ( matched == "yes" )
			break;
		}
	return remaining;
	}

function compute_votes(stage: Stage, features: Features): Vote
	{
	local probabilities: vector of double;
	local max_votes: vector of double;
	local rule_texts: vector of string;
	local total = 0.0;
	for ( class_index in classes )
		{
		probabilities[class_index] = 0.0;
		max_votes[class_index] = 0.0;
		rule_texts[class_index] = "";
		}
	for ( estimator_index in stage$estimators )
		{
		local remaining = find_remaining_rules(stage$estimators[estimator_index], features);
		local weight = 0.0;
		for ( rule_index in remaining )
			weight += remaining[rule_index]$weight;
		for ( rule_index in remaining )
			for ( class_index in classes )
				{
				local contribution = stage$estimators[estimator_index]$weight / weight * remaining[rule_index]$weight * remaining[rule_index]$probabilities[class_index];
				probabilities[class_index] += contribution;
				total += contribution;
				if ( contribution > max_votes[class_index] )
					{
					max_votes[class_index] = contribution;
					rule_texts[class_index] = remaining[rule_index]$rule_text;
					}
				}
		}
	for ( class_index in classes )
		probabilities[class_index] = total > 0.0 ? probabilities[class_index] / total : ( class_index == 0 ? 1.0 : 0.0 );
	return Vote($probabilities=probabilities, $rule_texts=rule_texts);
	}

function choose_class(probabilities: vector of double, cost_matrix: vector of double): count
	{
	local best = 0;
	local min_cost = 1e300;
	for ( predicted_class in classes )
		{
		local expected_cost = -1e-9 * probabilities[predicted_class]; # Ties go to the more probable class.
		for ( true_class in classes )
			expected_cost += probabilities[true_class] * cost_matrix[true_class * |classes| + predicted_class];
		if ( expected_cost < min_cost )
			{
			best = predicted_class;
			min_cost = expected_cost;
			}
		}
	return best;
	}

function reaches_exit_threshold(stage: Stage, probabilities: vector of double): bool
	{
	for ( class_index in classes )
		if ( probabilities[class_index] >= stage$exit_thresholds[class_index] )
			return T;
	return F;
	}

function classify_connection(c: connection)
	{
	local features = compute_features(c);
	for ( model_index in light_models )
		run_light_model(light_models[model_index], features);
	local result: Vote;
	for ( stage_index in stages )
		{
		result = compute_votes(stages[stage_index], features);
		if ( reaches_exit_threshold(stages[stage_index], result$probabilities) )
			break;
		}
	local service = features$texts["service"];
	local class_index = choose_class(result$probabilities, service in costs ? costs[service] : costs[""]);
	if ( class_index > 0 )
		NOTICE(Notice::Info($note=Attack, $conn=c, $sub=result$rule_texts[class_index],
		    $msg=fmt("%s, with a confidence of %.2f", classes[class_index], result$probabilities[class_index]),
		    $identifier=cat(c$id$orig_h, " ", classes[class_index])));
	}

# When this runs, the connection and all that started before it have an outcome.
event window_complete(c: connection)
	{
	add_to_history(c);
	if ( c$cisa_ended )
		classify_connection(c);
	}

event new_connection(c: connection)
	{
	schedule window_wait { CISA::window_complete(c) };
	}

event connection_state_remove(c: connection)
	{
	c$cisa_ended = T;
	if ( c?$cisa_entry )
		classify_connection(c);
	}
