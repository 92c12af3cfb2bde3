# A Ruby SDK from before token files. See ../matrix.py.
require "aws-sdk-core"

$stdout.sync = true
Aws.config.update(endpoint: ENV.fetch("AWS_ENDPOINT_URL"))
sts = nil
$stdin.each_line do
  sts ||= Aws::STS::Client.new
  puts sts.get_caller_identity.arn
rescue StandardError => e
  puts "error: #{e.message.tr("\n", " ")}"
end
