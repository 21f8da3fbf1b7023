openapi: 3.1.0
info:
  title: Sluice
  version: "1"
  description: >-
    Every route of the app. An inference body lists only the fields that the router reads; the others
    go to the engine, which checks them. api.md has the meaning of each header and error.
security: [{}, {key: []}, {anthropicKey: []}]

paths:
  /v1/chat/completions:
    post: &inference
      summary: A chat completion
      parameters:
        - {name: x-sluice-tenant, in: header, schema: {type: string, minLength: 1, maxLength: 128}}
        - {name: x-sluice-objective, in: header, schema: {type: string, minLength: 1, maxLength: 128}}
        - {name: x-sluice-ttft-ms, in: header, schema: {type: number, exclusiveMinimum: 0}}
        - {name: x-sluice-session, in: header, schema: {type: string}}
        - {name: x-request-id, in: header, schema: {type: string}}
        - {name: content-encoding, in: header, schema: {enum: [identity, gzip, deflate, zstd]}}
        - {name: traceparent, in: header, schema: {type: string}}
        - {name: tracestate, in: header, schema: {type: string}}
        - {name: x-llm-d-inference-fairness-id, in: header, schema: {type: string}}
        - {name: x-llm-d-inference-objective, in: header, schema: {type: string}}
        - {name: x-llm-d-inference-ttl, in: header, schema: {type: string}}
        - {name: x-llm-d-slo-ttft-ms, in: header, schema: {type: string}}
        - {name: x-llm-d-model-name-rewrite, in: header, schema: {type: string}}
      requestBody: {$ref: "#/components/requestBodies/Chat"}
      responses:
        "200": {$ref: "#/components/responses/Answer"}
        default: {$ref: "#/components/responses/Error"}
  /v1/chat/completions/batch:
    post: {<<: *inference, summary: A completion of each of several chats, requestBody: {$ref: "#/components/requestBodies/Chats"}}
  /v1/completions:
    post: {<<: *inference, summary: A completion, requestBody: {$ref: "#/components/requestBodies/Completion"}}
  /v1/responses:
    post: {<<: *inference, summary: A response, requestBody: {$ref: "#/components/requestBodies/Response"}}
  /v1/messages:
    post: {<<: *inference, summary: "A message, in Anthropic's API"}
  /v1/messages/count_tokens:
    post: {<<: *inference, summary: The tokens in a message}
  /v1/embeddings:
    post: &embed {<<: *inference, summary: Embeddings, requestBody: {$ref: "#/components/requestBodies/Embedding"}}
  /pooling:
    post: {<<: *embed, summary: A pooling model's output}
  /classify:
    post: {<<: *embed, summary: Labels}
  /v2/embed:
    post: &rare {<<: *inference, summary: "Embeddings, in Cohere's API", requestBody: {$ref: "#/components/requestBodies/Any"}}
  /generative_scoring:
    post: {<<: *rare, summary: The probabilities of labels after each item}
  /v1/systemone:
    post: {<<: *rare, summary: Answers to questions about a state}
  /invocations:
    post: {<<: *inference, summary: "SageMaker's route, for the body of any other"}
  /v1/audio/transcriptions:
    post: &audio {<<: *inference, summary: Speech as text, requestBody: {$ref: "#/components/requestBodies/Audio"}}
  /v1/audio/translations:
    post: {<<: *audio, summary: Speech as English text}
  /score:
    post: &score {<<: *inference, summary: Scores of pairs, requestBody: {$ref: "#/components/requestBodies/Pairs"}}
  /v1/score: {post: *score}
  /rerank:
    post: &rerank {<<: *score, summary: Documents by relevance}
  /v1/rerank: {post: *rerank}
  /v2/rerank: {post: *rerank}
  /tokenize:
    post: &tokenize {<<: *inference, summary: Text to token ids, requestBody: {$ref: "#/components/requestBodies/Any"}}
  /detokenize:
    post: {<<: *tokenize, summary: Token ids to text}

  /v1/models:
    get: &models
      summary: The models, adapters and aliases that the caller may use
      responses: &json
        "200": {$ref: "#/components/responses/Object"}
        default: {$ref: "#/components/responses/Error"}
  /v1/models/: {get: *models}
  /v1/models/{name}:
    get:
      summary: One of them
      parameters: &named [{$ref: "#/components/parameters/Name"}]
      responses: *json
  /v1/responses/{name}:
    get: {summary: A stored response, parameters: *named, responses: *json}

  /v1/files:
    get:
      summary: The tenant's files
      parameters:
        - &after {name: after, in: query, schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 10000}}
        - {name: order, in: query, schema: {enum: [asc, desc]}}
        - {name: purpose, in: query, schema: {type: string}}
      responses: *json
    post:
      summary: Upload the input of a batch
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              required: [file, purpose]
              properties:
                file: {type: string, format: binary}
                purpose: {enum: [batch]}
                "expires_after[anchor]": &anchor {enum: [created_at]}
                "expires_after[seconds]": &kept {type: integer, minimum: 3600, maximum: 2592000}
      responses: *json
  /v1/files/{name}:
    get: {summary: A file's size and expiry, parameters: *named, responses: *json}
    delete: {summary: Delete a file, parameters: *named, responses: *json}
  /v1/files/{name}/content:
    get:
      summary: A file's bytes
      parameters: *named
      responses:
        <<: *json
        "200": {description: The bytes, content: {application/octet-stream: {}}}
  /v1/batches:
    get:
      summary: The tenant's batches, the newest first
      parameters: [*after, {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 100}}]
      responses: *json
    post:
      summary: Start a batch
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [input_file_id, endpoint]
              properties:
                input_file_id: {type: string}
                endpoint: {enum: [/v1/chat/completions, /v1/completions, /v1/embeddings, /v1/responses]}
                completion_window: {enum: [24h]}
                metadata: {type: [object, "null"], maxProperties: 16, additionalProperties: {type: string, maxLength: 512}}
                output_expires_after: {type: object, required: [seconds], properties: {anchor: *anchor, seconds: *kept}}
      responses: *json
  /v1/batches/{name}:
    get: {summary: A batch's status and counts, parameters: *named, responses: *json}
  /v1/batches/{name}/cancel:
    post: {summary: Cancel a batch, parameters: *named, responses: *json}

  /health:
    get: &health {summary: 200 while the router runs, security: [], responses: *json}
    head: &bare {summary: The status alone, security: [], responses: {default: {description: No body}}}
  /ping: {get: *health, post: *health}
  /ready:
    get: &ready
      summary: Whether every model can serve. With keys, only a token gets their names
      security: &scraper [{}, {metricsToken: []}, {readToken: []}, {adminToken: []}]
      responses:
        <<: *json
        "503": {$ref: "#/components/responses/Object"}
    head: *bare
  /ready/{name}:
    get: {<<: *ready, summary: Whether one can, parameters: *named}
    head: {<<: *bare, parameters: *named}
  /metrics:
    get:
      summary: Prometheus metrics. With keys, they need a token
      security: *scraper
      responses:
        "200": {description: The text format, content: {text/plain: {}}}
        default: {$ref: "#/components/responses/Error"}
  /ui:
    get: &page
      summary: The live page
      security: []
      responses:
        "200": {description: A file, content: {text/html: {}, text/css: {}, text/javascript: {}, image/svg+xml: {}}}
        "307": {description: The same without the last slash}
        default: {$ref: "#/components/responses/Error"}
  /ui/: {get: *page}
  /ui/{name}:
    get: {<<: *page, summary: One of its files, parameters: *named}

  /admin/status:
    get: &readable
      summary: Queues, replicas and their scheduler plugins
      security: [{adminToken: []}, {readToken: []}]
      responses: *json
  /admin/overview:
    get: &overview
      <<: *readable
      summary: Who waits and why
      parameters: [{name: since, in: query, description: A Unix time, schema: {type: number}}]
  /admin/usage:
    get: &usage
      <<: *readable
      summary: Totals from the ledger
      parameters:
        - {name: "on", in: query, schema: &day {anyOf: [{type: string, format: date}, {type: string}]}}
        - {name: since, in: query, schema: *day}
        - {name: until, in: query, schema: *day}
        - {name: tenant, in: query, schema: {type: string}}
        - {name: model, in: query, schema: {type: string}}
        - {name: key, in: query, schema: {type: string}}
        - {name: by, in: query, schema: {type: string, default: "day,tenant,model"}}
  /admin/requests:
    get: &requests
      <<: *readable
      summary: The latest requests that were slow or that failed
      parameters:
        - {name: only, in: query, schema: {enum: [slow, failed]}}
        - {name: tenant, in: query, schema: {type: string}}
        - {name: key, in: query, schema: {type: string}}
        - {name: model, in: query, schema: {type: string}}
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 200, default: 20}}
  /admin/requests/{name}:
    get: &explain {<<: *readable, summary: What became of the requests with this id, parameters: *named}

  # The same, for the tenant of a key alone.
  /v1/status:
    get: {summary: Its limits and batches, security: &team [{key: []}, {anthropicKey: []}], responses: *json}
  /v1/overview: {get: {<<: *overview, security: *team}}
  /v1/usage: {get: {<<: *usage, summary: "Its totals, and what is left of its limits", security: *team}}
  /v1/requests: {get: {<<: *requests, security: *team}}
  /v1/requests/{name}: {get: {<<: *explain, security: *team}}

  /admin/keys:
    get:
      <<: *readable
      summary: Each key's name, state, expiry, limits and last use
      parameters: [{name: tenant, in: query, schema: {type: string}}]
    delete: &keyed
      summary: Revoke a key, by its name or the start of its hash
      security: [{adminToken: []}]
      parameters:
        - &keyTenant {name: tenant, in: query, required: true, schema: {type: string}}
        - &keyName {name: name, in: query, required: true, schema: {type: string}}
      responses: *json
    post:
      <<: *keyed
      summary: Add a key. Unless the body has the hash of an existing one, the reply has the new key
      parameters: [*keyTenant, *keyName, {name: force, in: query, schema: {type: boolean}}]
      requestBody:
        content:
          application/json:
            schema:
              type: object
              properties:
                <<: &terms
                  expires: {type: [string, "null"], description: A date or a time in ISO 8601}
                  limits: {type: object, description: As in a key's entry in the config}
                hash: {type: string}
    patch:
      <<: *keyed
      summary: Change an added key's expiry, or some of its limits
      requestBody:
        required: true
        content: {application/json: {schema: {type: object, properties: *terms}}}
  /admin/config:
    get: &admin {summary: The live args, security: [{adminToken: []}], responses: *json}
    put:
      <<: *admin
      summary: Replace them
      parameters:
        - &dryRun {name: dryRun, in: query, schema: {type: boolean}}
        - name: file
          in: query
          description: The path of the file that the args are from. They then get 409 if they would undo a later change
          schema: {type: string, maxLength: 4096}
        - {name: force, in: query, schema: {type: boolean}}
        - name: restoreKey
          in: query
          description: The hash, or its first 8 digits or more, of a revoked key that this config lists and that is to work again
          schema: {type: array, items: {type: string}}
        - {name: if-match, in: header, schema: {type: string}}
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "config.schema.json#/$defs/Config"}}}
  /admin/history:
    get: {<<: *admin, summary: What changed and when}
  /admin/history/{number}/rollback:
    post:
      <<: *admin
      summary: Return the config, or one model, to an entry
      parameters:
        - {name: number, in: path, required: true, schema: {type: integer}}
        - {name: model, in: query, schema: {type: string}}
        - *dryRun
  /admin/objectives/{name}:
    put:
      <<: *admin
      summary: Add or replace an objective
      parameters: *named
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              properties:
                priority: {$ref: "config.schema.json#/$defs/Objective/properties/priority"}
                ttft: {$ref: "config.schema.json#/$defs/Objective/properties/ttft"}
                ttl: {$ref: "config.schema.json#/$defs/Objective/properties/ttl"}
                onMiss: {$ref: "config.schema.json#/$defs/Objective/properties/onMiss"}
    delete: {<<: *admin, summary: Remove one, parameters: *named}
  /admin/models/{name}/rollback:
    post: {<<: *admin, summary: Go back to the last revision that worked, parameters: [{$ref: "#/components/parameters/Name"}, *dryRun]}
  /admin/replicas/{name}/logs:
    get: {<<: *admin, summary: An engine's last lines, parameters: *named}

components:
  securitySchemes:
    key: {type: http, scheme: bearer}
    anthropicKey: {type: apiKey, in: header, name: x-api-key}
    metricsToken: {type: http, scheme: bearer}
    adminToken: {type: http, scheme: bearer}
    readToken: {type: http, scheme: bearer}

  parameters:
    Name: {name: name, in: path, required: true, schema: {type: string, minLength: 1}}

  responses:
    Object:
      description: A JSON object
      content: {application/json: {schema: {type: object}}}
    Answer:
      description: The engine's answer, under the model name that was sent
      content: {application/json: {schema: {type: object}}, text/event-stream: {}, application/octet-stream: {}, text/plain: {}}
    Error:
      description: An error, in Anthropic's form on its two routes and in OpenAI's on the others
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error:
                type: object
                required: [message, type]
                properties:
                  message: {type: string}
                  type: {type: string}
                  code: {type: [string, integer, "null"]}
                  param: {type: [string, "null"]}

  requestBodies:
    Any:
      required: true
      content:
        application/json:
          schema:
            type: object
            properties: &common
              model: {type: string}
              cache_salt: {type: string}
    Completion:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [prompt]
            properties:
              <<: &sampling
                <<: *common
                n: {type: integer, minimum: 1}
                max_tokens: &count {type: [integer, "null"], minimum: 0}
                min_tokens: *count
                temperature: {type: number}
                return_token_ids: {type: boolean}
                stream: {type: boolean}
                stream_options:
                  type: object
                  properties: {include_usage: {type: boolean}, continuous_usage_stats: {type: boolean}}
              prompt: {$ref: "#/components/schemas/Prompts"}
    Chat:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [messages]
            properties:
              <<: *sampling
              messages: {$ref: "#/components/schemas/Messages"}
              system: {$ref: "#/components/schemas/Content"}
              tools: {type: array}
              max_completion_tokens: *count
    Chats:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [messages]
            properties:
              <<: *common
              messages: {type: array, minItems: 1, items: {$ref: "#/components/schemas/Messages"}}
              max_tokens: *count
              max_completion_tokens: *count
    Audio:
      required: true
      content:
        multipart/form-data:
          schema:
            type: object
            required: [file]
            properties:
              model: {type: string}
              file: {type: string, format: binary}
              response_format: {type: string}
              max_completion_tokens: {type: integer, minimum: 0}
              stream: {type: boolean}
    Response:
      required: true
      content:
        application/json:
          schema:
            type: object
            required: [input]
            properties:
              <<: *common
              input: {anyOf: [{type: string}, {$ref: "#/components/schemas/Messages"}]}
              instructions: {type: string}
              tools: {type: array}
              max_output_tokens: *count
              previous_response_id: {type: string}
              stream: {type: boolean}
    Embedding:
      required: true
      content:
        application/json:
          schema:
            type: object
            properties:
              <<: *common
              input: {$ref: "#/components/schemas/Prompts"}
              messages: {$ref: "#/components/schemas/Messages"}
    Pairs:
      required: true
      content:
        application/json:
          schema:
            type: object
            properties:
              <<: *common
              query: &content {$ref: "#/components/schemas/Content"}
              documents: *content
              text_1: *content
              text_2: *content

  schemas:
    Prompts:
      anyOf:
        - {type: string}
        - {type: array, items: {type: string}}
        - &ids {type: array, items: {type: integer}}
        - {type: array, items: *ids}
    Messages:
      type: array
      minItems: 1
      items: {type: object, properties: {role: {type: string}, content: *content}}
    Content:
      anyOf:
        - {type: [string, "null"]}
        - type: array
          items:
            type: [string, object]
            properties:
              type: {type: string}
              text: {type: string}
              image_url: {type: object, properties: {url: {type: string}}}
